"""`make gpu-check`: tests madgpu on this machine's GPU, through SQL on a private server."""
