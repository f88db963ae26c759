"""The pool of processes on this machine, which share memory with the parent."""
