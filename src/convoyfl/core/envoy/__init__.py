"""An Envoy's decisions. Start with `site`."""
