"""What replaces fastrnns: its command, its output, its factory, and a way to run creators that were written for it."""
