name: command
on: small
command: echo "$GREETING"; echo warning >&2; echo 1 > score.txt
env: {GREETING: hello}
labels: {team: vision}
outputs: [score.txt]
