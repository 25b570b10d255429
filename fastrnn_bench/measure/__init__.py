"""Plans a run and measures it in worker processes. The modules at this level serve more than one of the folders."""
