"""The wire, the routes, and the pipeline that every transformation across replicas runs."""
