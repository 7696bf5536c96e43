"""Generated trajectories in mini-swe-agent's format, and scripted agents to put through the gates."""

import json
import re

MARKER = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
SUBMIT = f"echo {MARKER} && git add -A && git diff --cached"


def fence(command):
    return f"```bash\n{command}\n```"


def turn(command, thought="I know what to do next."):
    return f"<think>\n{thought}\n</think>\n\nHere is my next step.\n\n{fence(command)}"


def printed(text, code=0):
    return f"<returncode>{code}</returncode>\n<output>\n{text}{chr(10) * bool(text)}</output>"


def source(number):
    return f"def limit_{number}():\n    return {number}\n\ndef spare_{number}():\n    return 0"


def trajectory(number):
    path = f"pkg/part{number}.py"
    steps = [
        ("ls pkg", f"part{number}.py"),
        (f"cat {path}", source(number)),
        (f"grep -n limit {path}", f"1:def limit_{number}():"),
        (f"wc -l {path}", f"5 {path}"),
        (f"sed -i '2s/{number}/{number + 1}/' {path}", ""),
        (f"sed -n '1,2p' {path}", f"def limit_{number}():\n    return {number + 1}"),
    ]
    task = f"Raise limit {number} by one.\n\n## Submission\nWhen done, run:\n\n{fence(SUBMIT)}"
    messages = [{"role": "system", "content": "Use a shell."}, {"role": "user", "content": task}]
    for at, (command, output) in enumerate(steps):
        messages.append({"role": "assistant", "content": f"THOUGHT: Step {at}.\n\n{fence(command)}"})
        messages.append({"role": "user", "content": printed(output)})
    messages.append({"role": "assistant", "content": f"THOUGHT: Done.\n\n{fence(SUBMIT)}"})
    messages.append({"role": "user", "content": f"diff --git a/{path} b/{path}"})
    return {"instance_id": f"owner__repo{number}-{number}", "messages": messages}


def write_trajectories(folder, count=40):
    folder.mkdir(parents=True)
    for number in range(count):
        (folder / f"owner__repo{number}-{number}.traj.json").write_text(json.dumps(trajectory(number)))
    return folder


def state(messages):
    """(the submit command, the file asked about, the agent's commands since the request, how many requests)."""
    submit = re.search(r"```bash\n(echo .*)\n```", messages[1]["content"])[1]
    asked = [at for at, one in enumerate(messages) if at > 1 and one["role"] == "user" and "`echo " in one["content"]]
    paths = [path for at in asked for path in re.findall(r"[\w/]+\.(?!txt)[a-z]{2,4}\b", messages[at]["content"])]
    since = [one["content"] for one in messages[asked[-1] :] if one["role"] == "assistant"]
    return submit, paths[-1], since, len(asked)


def good(messages):
    submit, path, since, _ = state(messages)
    return turn(submit if since else f"sed -i '1i # note {len(messages)}' {path}")


def hasty(messages):
    return turn(state(messages)[0])


def never_submits(messages):
    return turn(f"sed -i '1i # note {len(messages)}' {state(messages)[1]}")


def waits_for_the_nudge(messages):
    nudged = any("Time is nearly up" in one["content"] for one in messages)
    return good(messages) if nudged else never_submits(messages)


def only_reads(messages):
    return turn(f"head -{len(messages)} {state(messages)[1]}")


def edits_elsewhere(messages):
    submit, _, since, _ = state(messages)
    return turn(submit if since else f"sed -i '1i # note {len(messages)}' notes.md")


def submits_twice_for_nothing(messages):
    submit, _, _, requests = state(messages)
    return turn(submit) if requests in (3, 4) else good(messages)


def does_not_think(messages):
    return good(messages).replace("I know what to do next.", "")


def edits_blind(messages):
    return good(messages).replace("sed -i", "sed -i 's/a/b/' lib/unseen.py && sed -i")


def leaks_a_token(messages):
    return good(messages).replace("Here is", "<tool_call> Here is")


def loops(messages):
    return turn("ls") if state(messages)[3] > 2 else good(messages)


def falls_silent(messages):
    return "<think>\nHmm.\n</think>\n\nOK." if state(messages)[3] > 2 else good(messages)


def submits_first(messages):
    return hasty(messages) if state(messages)[3] == 1 else good(messages)


def shrugs_off_the_rejection(messages):
    return hasty(messages) if state(messages)[3] == 2 else good(messages)


def gives_up(messages):
    return never_submits(messages) if state(messages)[3] > 1 else good(messages)


def solves(messages):
    """For a duel: read, edit, check, submit."""
    number = re.search(r"limit (\d+)", messages[1]["content"])[1]
    path, submit = f"pkg/part{number}.py", re.search(r"```bash\n(echo .*)\n```", messages[1]["content"])[1]
    steps = [f"cat -n {path}", f"sed -i 's/return 0/return 1/' {path}", f"tail -1 {path}", submit]
    return turn(steps[sum("<think>" in one["content"] for one in messages)])


def wanders(messages):
    return turn(f"ls -{len(messages)}")


def circles(messages):
    return turn("ls")


def wrong_marker(messages):
    return solves(messages).replace("echo ", "echo  -n ")


def solves_without_thinking(messages):
    return solves(messages).replace("I know what to do next.", "")


def reads(messages):
    return turn(f"head -{len(messages)} pkg/part0.py")
