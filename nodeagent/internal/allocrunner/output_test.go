package allocrunner

import (
	"testing"
	"time"

	"muster/pb"
)

func TestAPrestartTaskThatEndedJustBeforeAPowerCutIsNotComplete(t *testing.T) {
	boot := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	for _, tt := range []struct {
		name       string
		output     taskOutput
		ended      time.Duration
		wantUnseen bool
	}{
		{name: "a prestart task before the boot", output: taskOutput{foundPrestart: true}, ended: -time.Minute, wantUnseen: true},
		{name: "a prestart task after the boot", output: taskOutput{foundPrestart: true}, ended: time.Minute},
		{name: "a run before the boot", ended: -time.Minute},
	} {
		exit := &pb.Exit{How: &pb.Exit_Code{}, Time: pb.Time(boot.Add(tt.ended))}
		got := tt.output.commit(&pb.Process{Attempt: 3, Exit: exit}, boot)
		if got.Exit.GetUnseen() != tt.wantUnseen || got.Attempt != 3 {
			t.Errorf("%s ended as %v", tt.name, got)
		}
	}
}
