"""The child process in which a run's steps execute: an Aggregator or a Collaborator."""
