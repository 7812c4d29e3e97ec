apiVersion: v2
name: tokenlane
description: A scheduling proxy for LLM servers that traces every token
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.27.0-0"
