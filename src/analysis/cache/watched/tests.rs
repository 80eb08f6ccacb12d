//! Simulated programs, whose miss curves are known in closed form.
