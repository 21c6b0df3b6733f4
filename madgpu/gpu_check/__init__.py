"""`make gpu-check`: proves madgpu on this machine's GPU, through SQL on a private server."""
