apiVersion: v2
name: convoy-director
description: The Director of a convoyfl federation.
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
