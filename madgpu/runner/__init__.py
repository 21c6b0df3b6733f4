"""`madgpu runner`: the service that runs a database's submissions."""
