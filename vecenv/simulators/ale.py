"""The Arcade Learning Environment."""

from typing import Any

from vecenv.simulators.base import Simulator


class ALE(Simulator):
    def registrar(self, env_id: str) -> tuple[str, str] | None:
        is_ours = env_id.startswith("ALE/") or "NoFrameskip" in env_id
        return ("ale_py", "atari") if is_ours else None

    def save_state(self, core: Any) -> dict[str, Any]:
        """Sticky actions have a generator of their own, inside the emulator."""
        if not hasattr(getattr(core, "ale", None), "cloneState"):
            return {}
        return {"emulator": core.ale.cloneState(include_rng=True)}

    def load_state(self, core: Any, state: dict[str, Any]) -> None:
        if "emulator" in state:
            core.ale.restoreState(state["emulator"])
