"""What every request passes before its route: who may call, and how long and how much a client may hold."""
