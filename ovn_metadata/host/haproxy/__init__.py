"""The haproxy processes that accept the guests' connections."""
