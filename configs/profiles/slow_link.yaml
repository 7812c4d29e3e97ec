# This is the default server with a 4 Gbit/s link, so a KV transfer takes longer than a prefill.

link_gb_per_s: 0.5
