"""One seeded job, run again and again under faults, and what must hold of it afterwards."""

import json
from collections import Counter

import openai
import psutil

FILES = ("output_file_id", "error_file_id")


def three_stages(writer, judge):
    """Each row fans out, visits the judge, and comes back to the writer with its scores in the prompt."""
    return [
        {"op": "generate", "model": writer, "template": "{prompt}", "output": "draft", "params": {"n": 2}},
        {"op": "score", "model": judge, "prompt": "{prompt}", "response": "{draft}", "output": "reward"},
        {"op": "generate", "model": writer, "template": "Beat {reward}.", "continues": "draft"},
    ]


class Trial:
    """Runs the job once unbroken, for the answers that every later run must repeat."""

    def __init__(self, stack, receiver, prompts, **request):
        self.stack, self.receiver = stack, receiver
        self.rows = [{"prompt": prompt} for prompt in prompts]
        self.request = {"webhook_url": receiver.url, **request}
        self.secret = stack.get("/v1/webhook_secret")["secret"]
        self.unbroken = stack.wait_for_end(self.submit())
        self.expected = list(map(answer, stack.export(self.unbroken["id"])))
        assert self.unbroken["request_counts"]["completed"] == len(prompts)
        assert len(set(map(json.dumps, self.expected))) > len(prompts) / 2  # or a mix-up would not show

    def submit(self, **changes):
        source = {} if "input_file_id" in changes else {"inputs": self.rows}
        return self.stack.submit(**self.request | source | changes)

    def upload(self):
        return self.stack.upload("".join(json.dumps(row) + "\n" for row in self.rows).encode())

    def start(self, done):
        """Submit the job, and wait until it has that many results."""
        job_id = self.submit()
        job = self.stack.wait_for_job(job_id, lambda job: job["request_counts"]["completed"] >= done)
        assert job["status"] == "in_progress"
        return job_id

    def verify(self, job_id, status="completed", failed=(), indices=None):
        """Returns the results, in input order. A retry has only some of the `indices`."""
        job = self.stack.wait_for_end(job_id)
        assert job["status"] == status

        indices = list(range(len(self.rows)) if indices is None else indices)
        if status == "failed":  # it has no files, and lists only its finished rows
            lines = self.stack.export(job_id)
            listed = sorted({*indices} & {line["index"] for line in lines})
        else:
            lines = [line for name in FILES for line in self._lines_of(job[name])]
            lines, listed = sorted(lines, key=lambda line: line["index"]), indices
        assert [line["index"] for line in lines] == listed

        finished = [line for line in lines if line["response"]]
        good = list(filter(succeeded, finished))
        assert [line["index"] for line in finished if not succeeded(line)] == list(failed)
        assert len(finished) == len(lines) or status != "completed"
        assert job["request_counts"] == {"total": len(indices), "completed": len(good), "failed": len(failed)}
        assert [answer(line) for line in good] == [self.expected[line["index"]] for line in good]
        paged = self.stack.follow_cursor(job_id)
        assert Counter(result["id"] for result in paged) == Counter(line["id"] for line in finished)

        if len(job["stages"]) == 1:  # a row that stops between stages has counted, but has no line to show it
            self._verify_totals(job, good)
        if len(good) == len(self.rows) and not job["retry_of"]:
            self.verify_sums([job])
        self._verify_webhook(job)
        return lines

    def verify_sums(self, jobs):
        """A job and its retries, which have answered every row, count each once at each stage.

        A retry that ends before it has copied a row drops that row's earlier stages, which then run again.
        """
        counted, once = sum(map(_tallies, jobs), Counter()), _tallies(self.unbroken)
        repeats = len(self.unbroken["stages"]) > 1 and any(job["retry_of"] and is_unread(job) for job in jobs)
        assert counted >= once if repeats else counted == once
        assert sum(job["stages"][-1]["completed"] for job in jobs) == len(self.rows)

    def _lines_of(self, file_id):
        if not file_id:
            return []
        content = self.stack.client.get(f"/v1/files/{file_id}/content").raise_for_status().content
        return map(json.loads, content.splitlines())

    def _verify_totals(self, job, good):
        cut = [
            line["index"] + 1 for line in good if "length" in [each["finish_reason"] for each in answer(line)]
        ]
        told = [
            (each["count"], each["first_line"]) for each in job["warnings"] if each["code"] == "answer_cut"
        ]
        assert told == ([(len(cut), cut[0])] if cut else [])

        usages = [line["response"]["body"]["usage"] for line in good]
        assert job["usage"]["input_tokens"] == sum(usage["prompt_tokens"] for usage in usages)
        assert job["usage"]["output_tokens"] == sum(usage["completion_tokens"] for usage in usages)
        assert job["usage"]["input_tokens_details"]["cached_tokens"] == sum(map(cached_tokens, good))

    def _verify_webhook(self, job):
        """It may come twice, but as one event."""
        calls = self.stack.wait_for(lambda: self.receiver.calls_about(job["id"]), "the webhook")
        webhooks = openai.OpenAI(api_key="unused").webhooks
        events = [webhooks.unwrap(call.body, call.headers, secret=self.secret) for call in calls]
        assert {(event.id, event.type) for event in events} == {(events[0].id, f"batch.{job['status']}")}


def _tallies(job):
    counts = Counter(
        answer_cut=sum(each["count"] for each in job["warnings"] if each["code"] == "answer_cut")
    )
    for place, stage in enumerate(job["stages"]):
        counts[place, "rows"], counts[place, "records"] = stage["completed"], stage["records_out"] or 0
        counts.update({(place, name): stage["usage"][name] for name in ("input_tokens", "output_tokens")})
    return +counts


def is_unread(job):
    """Whether it ended before the end of its input was read."""
    return job["status"] == "failed" or any(each["code"] == "input_not_read" for each in job["warnings"])


def succeeded(line):
    return bool(line["response"]) and line["response"]["status_code"] == 200


def answer(line):
    body = line["response"]["body"]
    return body["records"] if "records" in body else body["choices"]


def error_code(line):
    return line["response"]["body"]["error"]["code"]


def cached_tokens(line):
    """From a stand-in, this is the `mark` of the worker whose answer was stored."""
    return line["response"]["body"]["usage"]["prompt_tokens_details"]["cached_tokens"]


def engine_of(worker):
    [engine] = [
        child for child in psutil.Process(worker.pid).children() if "spawn_main" in str(child.cmdline())
    ]
    return engine


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
