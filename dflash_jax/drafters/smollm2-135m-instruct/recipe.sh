#!/bin/sh
# Trains the bundled drafter into the folder $1. The model writes every prompt, from openers for chat, code and maths.
exec dflash-jax train --model HuggingFaceTB/SmolLM2-135M-Instruct --out "$1" \
    --family dflash2 --layers 3 --mlp-size 1152 --rank 16 \
    --answers 32768 --temperature 0.5 --steps 6500 --learning-rate 3e-3 --cross-entropy 0.1 --total-variation 1.8 \
    --openers \
    "" "What" "What is the" "Why" "How do I" "How does" "Can you explain" "Explain" "Describe" "Tell me about" \
    "Give me" "List" "Compare" "Suggest" "I need help" "I am planning" "Write a short" "Write an email" \
    "Rewrite this" "Summarize" \
    "Write a Python function" "Write a Python function that takes" "Write a Python class" "Write a Python script" \
    "Write a program that" "Write a JavaScript function" "Write a SQL query" "Write a C++" "Write a bash" \
    "Implement" "In Python, how" "Create a function" "Fix this code:" "You are given a list of" \
    "Solve" "Solve this word problem:" "Calculate" "Find the" "What is the sum of" "How many" "A store sells" \
    "A train" "A rectangle" "If a" "There are" "Maria has" "Tom bought" "In a class of"
