"""Each run of a sweep writes the id of its job."""

from pathlib import Path

import hydra
import submitit
from omegaconf import DictConfig


@hydra.main(version_base=None)
def main(config: DictConfig) -> None:
    Path(f"rate-{config.rate}").write_text(submitit.JobEnvironment().job_id)


if __name__ == "__main__":
    main()
