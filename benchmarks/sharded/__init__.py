"""What sharding costs on one rank."""
