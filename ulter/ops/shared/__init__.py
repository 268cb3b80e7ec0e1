"""What the processes of `ulter serve` share with each other and with a run: in the workspace, or in Valkey."""
