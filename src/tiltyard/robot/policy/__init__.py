"""The policy's networks, and the trained policy that a robot calls.

Read `network` first. Shapes use these letters: B rows in a batch, V cameras, H by W pixels, N tokens, T action steps,
A arms and D draws of noise for each row.

Saved weights are named after the attributes of the modules, so these names cannot change:

    reading           cross-attention to the sentence
    looking           cross-attention to the scene
    moving, turning   the self-attention branches for position and for rotation
    laterals          1x1 convolutions that project the backbone's feature maps, as in a feature pyramid
    straight          a linear skip connection from proprioception to the actions
    commands          the standardiser of the last two actions
"""
