"""`review`: ask a person about a duel's disagreements, and store the verdict that their choices give."""

import sys
import webbrowser
from pathlib import Path
from typing import Any

from tiltyard.arena.result import DuelResult
from tiltyard.arena.unreferenced.review import Review
from tiltyard.core import safe_files
from tiltyard.core.console import counted, say
from tiltyard.core.filenames import CHOICES, REFERENCES
from tiltyard.core.storage import locked, read_record, write_record
from tiltyard.report.page import write_report
from tiltyard.reviewing.page import ReviewServer
from tiltyard.reviewing.session import ReviewSession
from tiltyard.reviewing.settings import ReviewSettings
from tiltyard.reviewing.sheet import read_sheet, write_sheet
from tiltyard.reviewing.sources import duel_to_review
from tiltyard.reviewing.threshold import ThresholdReview


def review(run: str | Path, **options: Any) -> DuelResult:
    """Get a verdict from a person's choices where a duel's sides disagree. Options are `tiltyard review`'s flags."""
    settings = ReviewSettings.parse({"run": run, **options})
    safe_files.require_real_run()
    folder = duel_to_review(settings.run)
    with locked(folder, settings):
        safe_files.require_free(folder / CHOICES, folder / REFERENCES)
        session = ReviewSession(folder, settings.threshold)
        session.save_result()
        try:
            if settings.sheet and settings.sheet.exists() and settings.sheet.stat().st_size:
                read_sheet(session, settings.sheet)
            elif settings.sheet:
                write_sheet(session, settings.sheet)
            elif session.aim.next_question():
                _ask_on_page(session, settings)
        finally:  # An interrupt ends a review as well as any other way does.
            result = session.save_result()
            reference_count = session.review.log.write_references()
            write_report(folder)
            if session.run:
                _update_run(session.run, session.review, result)
    if reference_count:
        say(f"To learn from the {counted(reference_count, 'right answer')}, train with --reviewed {folder}.")
    return result


def _update_run(run: Path, review: Review, result: DuelResult) -> None:
    """Give a training run the threshold that the choices prove, and show that and the verdict in its report."""
    assert result.review
    with locked(run):
        # The proof is read only now, since the run may have been repeated while the person was judging.
        record = read_record(run / "run.json")
        if threshold := ThresholdReview.of(run, review):
            result.review.cascade = threshold.save()
            record["cascade"] = result.review.cascade.summary
        if record.get("agreement"):
            record["agreement"]["summary"] = f"By its review, the student alone gets {result.summary}"
        write_record(run / "run.json", record)
        write_report(run)


def _ask_on_page(session: ReviewSession, settings: ReviewSettings) -> None:
    with ReviewServer(session, settings.port) as server:
        say(f"Review the disagreements at {server.url}")
        say("Each choice is saved at once. Stop whenever you like, and repeat this command to go on.")
        if settings.browser and sys.stderr.isatty():
            webbrowser.open(server.url)
        server.run()
