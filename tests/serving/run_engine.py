"""`run_engine.py MODEL OPTIONS PROMPT OUT` writes what an engine makes of a prompt, as JSON."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    engine = LLM(sys.argv[1], **json.loads(sys.argv[2]))
    greedy = SamplingParams(temperature=0, max_tokens=3, prompt_logprobs=0)
    (result,) = engine.generate([json.loads(sys.argv[3])], greedy)
    pairs = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    answer = {"logprobs": [entry[token].logprob for token, entry in pairs]}
    answer |= {"text": result.outputs[0].text, "taken": engine.collective_rpc("taken_layers")}
    Path(sys.argv[4]).write_text(json.dumps(answer))
