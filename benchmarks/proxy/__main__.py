from benchmarks.command import run_one

if __name__ == "__main__":
    run_one(
        "benchmarks.proxy",
        [
            "peers",
            "relay",
            "resume",
            "scale",
            "bursts",
            "upgrade",
            "replica_costs",
            "replica_goodput",
        ],
    )
