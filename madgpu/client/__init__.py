"""What runs on the user's side: Python client, command line, installer, private server."""
