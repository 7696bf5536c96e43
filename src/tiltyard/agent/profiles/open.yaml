# Any chat model on your own traces: the competition's protocol and gates, without its model, quotas or upload rules.
extends: albedo
genesis: null
genesis_revision: null
submission: null
draw: {held_out: 0.2, families: {}, per_repo: null, non_python: 1}
duel: {max_new_tokens: 1024}
chain: {max_new_tokens: 1024}
policy: {max_new_tokens: 1024}
terminal: {refused: {}}
