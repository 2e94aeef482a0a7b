# In force when no policy is given: the well-known model hosts, with the default plugins.
version: 1
routes:
  - {name: openai, kind: llm, upstream: "https://api.openai.com"}
  - {name: anthropic, kind: llm, upstream: "https://api.anthropic.com"}
  - {name: gemini, kind: llm, upstream: "https://generativelanguage.googleapis.com"}
  - {name: mistral, kind: llm, upstream: "https://api.mistral.ai"}
  - {name: groq, kind: llm, upstream: "https://api.groq.com"}
  - {name: deepseek, kind: llm, upstream: "https://api.deepseek.com"}
  - {name: xai, kind: llm, upstream: "https://api.x.ai"}
  - {name: openrouter, kind: llm, upstream: "https://openrouter.ai"}
  - {name: together, kind: llm, upstream: "https://api.together.xyz"}
  - {name: dashscope, kind: llm, upstream: "https://dashscope.aliyuncs.com"}
