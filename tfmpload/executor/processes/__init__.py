"""The backend that runs workers as processes on this machine."""
