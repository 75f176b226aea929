package docker

import (
	"context"
	"strconv"

	"github.com/moby/moby/client"
)

// An engine that is asked for a log with a torn record ends its answer there, or skips an unknown
// amount, and reports no error. It finds a tail by counting lines, so one that begins later is whole.

// tailSurvey describes the engine's answer to a request for some last messages.
type tailSurvey struct {
	whole bool  // there were as many as were asked for
	first int64 // the time of the first, or zero if there was none
}

func (s *apiSource) survey(ctx context.Context, length int) (tailSurvey, error) {
	var survey tailSurvey
	count := 0
	err := s.request(ctx, client.ContainerLogsOptions{Tail: strconv.Itoa(length)}, func(m message) error {
		if count == 0 {
			survey.first = m.time
		}
		count++
		return nil
	})
	survey.whole = count >= length
	return survey, err
}

// copyPastTear is for a log that seems to have been copied to its end. If it has a later message that an ordinary
// copy does not reach, a record before that is torn, and from then on only whole tails are copied.
func (s *apiSource) copyPastTear(ctx context.Context) error {
	if s.torn {
		return nil
	}
	newest, err := s.survey(ctx, 1)
	if err != nil || newest.first <= s.last {
		return err
	}
	before := s.last
	if err := s.copy(ctx); err != nil || s.last != before {
		return err
	}
	s.torn = true
	return s.copy(ctx)
}

// copyWholeTail copies what is new in the part of the log that follows its last torn record.
func (s *apiSource) copyWholeTail(ctx context.Context) error {
	length, err := s.wholeTailLength(ctx)
	if err != nil || length == 0 {
		return err
	}
	return s.copyByTime(ctx, strconv.Itoa(length), gapDamaged)
}

// wholeTailLength returns the length of a whole tail that reaches back to the checkpoint, or else that of the longest.
func (s *apiSource) wholeTailLength(ctx context.Context) (int, error) {
	whole, broken := 0, 0 // the longest that is known to be whole, and the shortest that is known not to be, if any is
	reachesBack := false
	for broken != whole+1 {
		length := (whole + broken) / 2
		if broken == 0 {
			length = 4*whole + 1
		}
		survey, err := s.survey(ctx, length)
		switch {
		case err != nil:
			return 0, err
		case !survey.whole:
			broken = length
		case reachesBack: // One step more than is needed leaves room for the log to grow before it is copied.
			return length, nil
		default:
			whole = length
			reachesBack = survey.first < s.checkpoint.latest()
		}
	}
	return whole, nil
}
