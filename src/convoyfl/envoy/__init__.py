"""The Envoy: a site's long-lived process, which dials the Director and supervises Collaborators."""
