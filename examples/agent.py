"""Ask a real model why the CI of pull request 18 failed, with the tools of `ci_failure.py`.

    python examples/agent.py openai|responses|anthropic|gemini|bedrock MODEL

It needs that provider's SDK, which finds its key in the environment as usual. For vLLM, Ollama,
Mistral or Groq, choose `openai` and set OPENAI_BASE_URL.
"""

import argparse
import asyncio

from ci_failure import orchestrator

import toolweave_adapters as adapters


def connect(provider, model):
    """The adapter's class, the SDK's client, and what each request needs."""
    if provider == "anthropic":
        from anthropic import AsyncAnthropic

        return adapters.AnthropicMessages, AsyncAnthropic(), {"model": model, "max_tokens": 2000}
    if provider == "gemini":
        from google.genai import Client

        return adapters.GeminiContent, Client(), {"model": model}
    if provider == "bedrock":
        import boto3

        return adapters.BedrockConverse, boto3.client("bedrock-runtime"), {"modelId": model}
    from openai import AsyncOpenAI

    adapter = adapters.OpenAIChat if provider == "openai" else adapters.OpenAIResponses
    return adapter, AsyncOpenAI(), {"model": model}


def show(event):
    if event.kind == "text":
        print(event.text, end="", flush=True)
    elif event.kind == "started":
        print(f"\n[{event.name}]", flush=True)


async def main(provider, model):
    adapter, client, request = connect(provider, model)
    question = "Why did the CI of PR 18 fail?"
    run = await adapter(orchestrator).run_agent(
        client, question, stream=True, on_event=show, **request
    )
    tokens = run.usage.input_tokens + run.usage.output_tokens
    print(f"\n\n{run.stop} after {len(run.turns)} turns and {tokens:,} tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "provider", choices=["openai", "responses", "anthropic", "gemini", "bedrock"]
    )
    parser.add_argument("model")
    asyncio.run(main(**vars(parser.parse_args())))
