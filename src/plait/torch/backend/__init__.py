"""The process group that `init_process_group("plait")` gives."""
