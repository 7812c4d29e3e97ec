"""What clients and backends say to each other: routes, errors, bodies, events and ids."""
