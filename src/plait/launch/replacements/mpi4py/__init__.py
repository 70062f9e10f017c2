"""`plait run --replace mpi4py` puts this first on the path. It gives way to what it sets up."""

from plait.launch import replacing

replacing.replace_mpi4py()
