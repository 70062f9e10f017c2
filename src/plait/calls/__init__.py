"""From the arguments of a call to what the engine runs: checks, buffers and programs."""
