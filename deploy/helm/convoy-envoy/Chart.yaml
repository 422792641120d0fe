apiVersion: v2
name: convoy-envoy
description: The Envoy of one site in a convoyfl federation.
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
