"""What setup.py needs to know about the machine. None of it is installed."""
