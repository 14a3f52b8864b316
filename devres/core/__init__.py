"""Resources, plans and leases. docs/architecture.md maps these files."""
