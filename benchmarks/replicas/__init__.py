"""Replicas that share no disk, on a real valkey-server."""
