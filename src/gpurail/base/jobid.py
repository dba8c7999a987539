"""The name of a job, whichever engine started it."""

import msgspec

STANDALONE = "run"


class JobId(msgspec.Struct, frozen=True):
    """`engine` is one that `submit` knows, flux, or `run` for a job that no engine started."""

    engine: str
    cluster: str
    native: str

    def __str__(self) -> str:
        return f"{self.engine}:{self.cluster}:{self.native}"

    def answers_to(self, text: str) -> bool:
        """Users may leave out the cluster, the engine too, and PBS's `.server` ending."""
        natives = {self.native, self.native.partition(".")[0]}
        return text == str(self) or text.removeprefix(f"{self.engine}:") in natives
