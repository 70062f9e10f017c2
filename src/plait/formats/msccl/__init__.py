"""The files of msccl-tools, and of the MSCCL and RCCL runtimes."""
