package reconciler

// slotState is the state that a slot is in once its pending updates are written.
type slotState uint8

const (
	// slotUnwanted is the state of a slot that the job does not want filled now.
	slotUnwanted slotState = iota

	// In these states no alloc fills the slot.

	slotEmpty        // It may be given one.
	slotNoRoomOnNode // It is a per-node slot, and its node cannot take an alloc now.
	slotAwaitingStop // Its last copy must have stopped before the next starts.
	slotAwaitingNode // A copy may still run on a node that is silent, or has yet to report its end.
	slotBackingOff   // Its last alloc failed, and the next attempt is not due yet.
	slotGaveUp       // It gets no further attempt.

	// In these it has an alloc that is up to date.

	slotStarting // The alloc is not healthy, or not yet.
	slotHealthy

	// In these it has an outdated alloc. A rollout replaces them in this order.

	slotOutdatedDown    // The alloc does not serve.
	slotOutdatedWarming // The alloc serves, but is not healthy yet.
	slotOutdatedHealthy

	// In these it has an outdated alloc, and a canary beside that.

	slotCanaryStarting
	slotCanaryHealthy

	// These are only for the slots of a run.

	slotWorking   // An attempt has not ended.
	slotSucceeded // Its work is done.

	numSlotStates
)

// slotFlag is something that a group counts among its slots, whatever their state.
type slotFlag int

const (
	// flagUnavailable marks a slot that counts against the disruption budget.
	flagUnavailable slotFlag = iota
	// flagWarming marks a slot that is unavailable although its alloc serves, as it has yet to do
	// so for min_healthy_time.
	flagWarming
	// flagOnNewVersion marks a slot that has been given over to a guarded version,
	// and keeps that version.
	flagOnNewVersion
	// flagUsesQuota marks a slot that counts against the quota of a guarded version. It is on
	// that version, is about to be, or has an alloc of it beside an old one.
	flagUsesQuota
	// flagUnsettled marks a slot that waits for an alloc, or for the first verdict
	// on its alloc's health.
	flagUnsettled

	numSlotFlags
)

// slotSummary is what a group's index remembers of a slot's diff.
type slotSummary struct {
	state slotState
	flags [numSlotFlags]bool
}
