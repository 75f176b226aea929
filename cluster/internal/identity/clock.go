package identity

// ClockAdvice is the cure for a certificate that is refused for its dates.
const ClockAdvice = "set the clock that is wrong; certificates then renew themselves, with no restart"
