"""Every command and every public function, on a small and a large input. Clicks are simulated."""
