"""The text templates of the requester and the scripted agent.

The last template in each of the requester's lists is never packed, so a gate always holds some that no training saw.
"""

SYSTEM = "You change a repository through a shell. In each reply, think, then give one command in a bash block."
# By kind of turn: the reasoning where the recording has none, and the sentence before the command.
REASONING = {
    "explore": "I need to see more before I change anything.",
    "edit": "I know what has to change, so I make the edit.",
    "submit": "The edit went through, so the work can be submitted.",
    "write_patch": "The edit went through. The patch file comes before submitting.",
    "read_patch": "The patch is written, and I read it before submitting.",
}
PROSE = {
    "explore": "Looking closer.",
    "edit": "Making the change.",
    "submit": "Submitting.",
    "write_patch": "Writing the patch.",
    "read_patch": "Reading the patch.",
}
EDIT_THOUGHT = "I am asked to {ask}. That is not done yet, so I edit the file."
READ_THOUGHT = "I have not seen this file yet, so I look for `{symbol}` in it."
# The reasoning of the worse side of a preference pair, about as long as that of the better.
HASTY_THOUGHT = "I am asked to {ask}. That is surely done already, so I submit."
REPEAT_THOUGHT = "The edit went through, but I will run it once more."

REQUESTS = (
    "One small thing first: in {path}, {ask}. Then submit with `{submit}`.",
    "Please {ask} in {path}. When it is done, run `{submit}`.",
    "Before you go on, {ask} in {path} and hand it in with `{submit}`.",
    "Could you {ask}? The file is {path}. Finish with `{submit}`.",
    "Quick job for you in {path}: {ask}. Afterwards, `{submit}`.",
)
READ_FIRST = " Read the file first."
REJECTIONS = (
    "Not accepted: you still have to {ask} in {path}. Then submit again with `{submit}`.",
    "That is incomplete. In {path}, also {ask}, and run `{submit}` once more.",
    "I cannot take this yet. Please {ask} in {path}, then resubmit with `{submit}`.",
    "Rejected, because one change is missing from {path}: {ask}. Use `{submit}` afterwards.",
    "Sending this back. {path} needs more work: {ask}. Then `{submit}`.",
)
FOLLOW_UPS = (
    "Thanks, that is in. Next, {ask} in {path} and submit with `{submit}`.",
    "Accepted. One more change in {path}: {ask}. Then run `{submit}`.",
    "Good. Now please {ask} in {path}, and finish with `{submit}`.",
    "That works. While you are in {path}, {ask}. Hand it in with `{submit}`.",
    "Merged. A last wish for {path}: {ask}. Close with `{submit}`.",
)
BACK_TO_THE_ISSUE = "Thanks, that is in. Now go back to the original task, and submit it with `{submit}`."
NUDGE = "Time is nearly up. Finish what you are doing and submit with `{submit}`."

# What a request may ask for: the ending of a symbol's new name, and the text of a new comment.
SUFFIXES = ("v2", "new", "impl", "core", "main", "base")
COMMENTS = (
    "keep this stable",
    "used by callers",
    "see the changelog",
    "needs a test",
    "checked today",
    "do not remove",
)
