from benchmarks.command import run_one

if __name__ == "__main__":
    run_one(
        "benchmarks.simulated",
        ["suite", "goodput", "agents", "autoscaling", "diagnosis", "big_report", "decisions"],
    )
