from benchmarks.command import run_one

if __name__ == "__main__":
    run_one(
        "benchmarks.engines",
        [
            "flood",
            "batch",
            "disaggregation",
            "speculation",
            "token_budget",
            "kills",
            "diagnosis_live",
        ],
    )
