"""The node agents that offer rails to Kubernetes and Nomad."""
