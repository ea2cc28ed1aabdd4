"""The nodes and pods of Alibaba's 2023 GPU trace, as allot's keys."""

from dataclasses import dataclass
from pathlib import Path

from simulate import Row, read_csv

FOLDER = "alibaba-gpu-v2023"


@dataclass(frozen=True)
class Pod:
    milli_gpus: int
    milli_cpus: int
    mebibytes: int
    models: str

    def job(self) -> dict[str, str | int]:
        return {
            "gpus": f"{self.milli_gpus}m",
            "cpus": f"{self.milli_cpus}m",
            "memory": f"{self.mebibytes}Mi",
            "gpu_model": self.models,
        }


def pods(data: Path, name: str) -> list[Pod]:
    return [
        Pod(
            int(row["num_gpu"]) * int(row["gpu_milli"]),
            int(row["cpu_milli"]),
            int(row["memory_mib"]),
            row.get("gpu_spec", ""),
        )
        for row in read_csv(data / FOLDER / f"openb_pod_list_{name}.csv")
    ]


def nodes(data: Path) -> list[Row]:
    return [
        {
            "name": row["sn"],
            "gpus": int(row["gpu"]),
            "gpu_model": row["model"],
            "cpus": f"{row['cpu_milli']}m",
            "memory": f"{row['memory_mib']}Mi",
        }
        for row in read_csv(data / FOLDER / "openb_node_list_gpu_node.csv")
    ]


def milli_gpus(cluster: list[Row]) -> int:
    return 1000 * sum(int(node["gpus"]) for node in cluster)
