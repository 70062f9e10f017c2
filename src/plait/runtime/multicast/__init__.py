"""Setting multicast up: a group's sockets, and what the job has agreed about them."""
