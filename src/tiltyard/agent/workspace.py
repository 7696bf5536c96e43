"""The one folder that every default path lies under, and the profile that applies there."""

from pathlib import Path
from typing import Literal

from tiltyard.agent.profile import Profile, load_profile
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.settings import Settings

Stage = Literal["sft", "rl", "dpo"]


class Workspace(Settings):
    """The settings that every agent command has, and the default paths that follow from them."""

    workspace: Path = Path("runs/agent")
    """The folder for data, packs, adapters, exports and results."""
    profile: str | Path | None = None
    """albedo, open or a YAML file. Default: profile.yaml in the workspace if it is there, else albedo."""

    def load_profile(self) -> Profile:
        """Read the profile that applies."""
        if self.profile:
            return load_profile(self.profile)
        in_workspace = self.workspace / "profile.yaml"
        return load_profile(in_workspace if in_workspace.exists() else "albedo")

    def adapter_folder(self, stage: Stage) -> Path:
        """Return where a stage trains by default."""
        return self.workspace / "adapters" / stage

    def export_folder(self, stage: Stage) -> Path:
        """Return where a stage's merged model goes by default."""
        return self.workspace / "exports" / stage

    def exported(self, stage: Stage, flag: str) -> Path:
        """Return the folder of a stage's export. If there is none, the error suggests `flag`."""
        if not (self.export_folder(stage) / "config.json").exists():
            raise TiltyardError(
                f"{self.export_folder(stage)} holds no model. "
                f"Run `tiltyard agent {stage}` and `tiltyard agent export --stage {stage}`, or give {flag}."
            )
        return self.export_folder(stage)

    def genesis_model(self, flag: str) -> str:
        """Return the starting model: a Hub id, or the folder of its pinned revision. An error suggests `flag`."""
        profile = self.load_profile()
        if not profile.genesis:
            raise TiltyardError(f"The profile names no starting model. Set `genesis` in it, or give {flag}.")
        if not profile.genesis_revision:
            return profile.genesis
        from huggingface_hub import snapshot_download

        try:
            return str(snapshot_download(profile.genesis, revision=profile.genesis_revision))
        except Exception as error:
            raise TiltyardError(
                f"{profile.genesis} did not download ({first_line(error)}). Give {flag}, or another --profile."
            ) from error
