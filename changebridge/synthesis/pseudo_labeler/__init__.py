"""The networks that label pool pairs, guide placement and score synthetic pairs."""
