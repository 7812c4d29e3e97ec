# The trainer adds its servers at /workers, and updates their weights through the proxy.

backends: []
admin: {key: "${ADMIN_KEY}"}
extra_routes: [POST /update_weights, POST /update_weights_from_disk, POST /reset_prefix_cache]
